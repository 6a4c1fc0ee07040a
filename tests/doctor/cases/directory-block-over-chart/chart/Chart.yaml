apiVersion: v2
name: mail
version: 0.1.0
