apiVersion: v1
kind: Secret
metadata: {name: harbour-login, labels: {argocd.argoproj.io/secret-type: repo-creds}}
stringData: {url: "https://charts.example.com", password: placeholder-never-print-this}
