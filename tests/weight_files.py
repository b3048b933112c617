"""Changes to a published model's files."""

import safetensors.numpy


def change_weights(path):
    """Moves one number of one matrix a little, as further training would."""
    tensors = safetensors.numpy.load_file(path)
    next(x for name, x in tensors.items() if "mlp" in name and x.ndim == 2)[0, 0] += 0.01
    safetensors.numpy.save_file(tensors, path)
