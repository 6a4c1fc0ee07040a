apiVersion: v2
name: tannery
version: 1.0.0
