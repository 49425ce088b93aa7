"""Read access to Hugging Face data sets, as `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""
