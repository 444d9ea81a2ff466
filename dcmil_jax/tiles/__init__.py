"""The tile store, tile sampling, JPEG decoding and the TFDS builder."""
