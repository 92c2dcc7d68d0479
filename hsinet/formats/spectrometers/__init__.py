"""Files of point spectrometers: ASD, SVC, Spectral Evolution, OPUS, JCAMP-DX, SPC, text and libraries."""

from hsinet.formats.spectrometers.columns import is_text_spectrum
from hsinet.formats.spectrometers.read import is_spectrometer_file, read_spectra
from hsinet.formats.spectrometers.spectrum import Spectrum

__all__ = ["Spectrum", "is_spectrometer_file", "is_text_spectrum", "read_spectra"]
