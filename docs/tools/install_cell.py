# This cell installs transformer-jax where it is missing, as on a new Colab machine.
import importlib.metadata
import importlib.util
import subprocess
import sys

from packaging.version import Version

ADDRESS = ""  # git+URL of the repository, or the path of a clone or of a wheel


def versions() -> dict[str, str]:
    packages = reversed(list(importlib.metadata.distributions()))  # The first on the path counts.
    return {str(package.name).lower().replace("-", "_"): package.version for package in packages}


if importlib.util.find_spec("transformer_jax") is None:
    if not ADDRESS:
        raise SystemExit(
            "Set ADDRESS above to git+ and the URL that you got transformer-jax from. If it has "
            "none, run `pip wheel --no-deps .` in your clone, upload the .whl, and give its name."
        )
    before = versions()
    # A JAX that is new enough stays. An older one is upgraded, together with its plug-in.
    plugins = {"jax_cuda12_plugin": "cuda12", "jax_cuda13_plugin": "cuda13", "libtpu": "tpu"}
    extras = ",".join(extra for name, extra in plugins.items() if name in before)
    new_enough = Version(before.get("jax", "0")) >= Version("0.10.2")
    requirement = f"jax=={before['jax']}" if new_enough else f"jax[{extras}]"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", ADDRESS, requirement], check=True)
    importlib.invalidate_caches()
    if any(name in sys.modules for name, _ in before.items() - versions().items()):
        raise SystemExit("A library in use was upgraded. Restart the runtime, and run all cells.")
