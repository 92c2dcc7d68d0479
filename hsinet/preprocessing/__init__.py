"""What a model does to spectra before it learns from them: a list of steps, and the views of ``auto``."""
