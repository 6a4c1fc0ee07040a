apiVersion: v2
name: dice
version: 0.1.0
