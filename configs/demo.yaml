# Trains on synthetic shapes in seconds, with nothing to download.
extends: small
data: {generate: 400, size: 160}
train: {epochs: 8}
