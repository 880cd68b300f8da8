class ServerArgs:
    @staticmethod
    def add_cli_args(parser):
        for name in ("model-path", "served-model-name", "tokenizer-path", "host", "config", "quantization"):
            parser.add_argument(f"--{name}")
        for name in ("reasoning-parser", "tool-call-parser", "device", "dtype", "attention-backend", "grammar-backend"):
            parser.add_argument(f"--{name}")
        for name in ("port", "max-running-requests", "cuda-graph-max-bs-decode", "watchdog-timeout"):
            parser.add_argument(f"--{name}", type=int)
        for name in (
            "tp-size",
            "pp-size",
            "dp-size",
            "ep",
            "max-total-tokens",
            "context-length",
            "chunked-prefill-size",
        ):
            parser.add_argument(f"--{name}", type=int)
        for name in ("dist-init-addr", "disaggregation-mode"):
            parser.add_argument(f"--{name}")
        for name in ("nnodes", "node-rank", "base-gpu-id", "disaggregation-bootstrap-port", "stream-interval"):
            parser.add_argument(f"--{name}", type=int)
        for name in (
            "incremental-streaming-output",
            "trust-remote-code",
            "allow-auto-truncate",
            "disable-overlap-schedule",
        ):
            parser.add_argument(f"--{name}", action="store_true")
