apiVersion: v2
name: ticker
version: 0.1.0
