# A chat model and an embedding model behind one endpoint. Requests choose one by name.
#   fastdeploy-dp serve --config configs/two_models.yaml
device: cpu
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served_model_name: [chat, default]
    dp: 2
  - model: ./embedder.gguf  # any embedding model in GGUF form
    served_model_name: embed
    engine: llama
    engine_args: --embeddings
