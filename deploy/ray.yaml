# INKSTREAM_API_KEY=... serve run deploy/ray.yaml
# docs/deployment.md lists the args.
http_options:
  host: 127.0.0.1 # Ray's own default is every address
  port: 8000

applications:
  - name: inkstream
    import_path: inkstream_server.ray_serve:build
    args:
      model: openai-community/gpt2
      min_replicas: 2
      max_replicas: 4
      cpus: 1 # for each replica
      gpu: false # true gives each replica a GPU
