"""What a model does to spectra before it learns from them."""
