format: 1
extends: []
