raise SystemExit("the GPU check must not need Paddle")
