"""The pipeline's stages, one module or package each. `runner` lists them and runs them in order."""
