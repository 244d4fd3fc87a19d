"""Speech and text inference on any accelerator."""
