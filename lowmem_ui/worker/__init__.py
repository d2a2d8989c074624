"""The only part that imports torch. Its modules are started as processes, never imported from outside."""

import logging
import os

# On some CPUs, importing bitsandbytes fetches code from the Hub and loads it, for a product that we never use.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
