apiVersion: v2
name: fedmend
description: An active and a standby fedmend coordinator on Postgres
version: 0.1.0
appVersion: 0.1.0
