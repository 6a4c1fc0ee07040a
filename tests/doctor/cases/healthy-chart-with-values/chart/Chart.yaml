apiVersion: v2
name: digest
version: 0.1.0
