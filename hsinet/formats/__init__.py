"""Readers and writers: tables, cubes, pictures, spectrometer files and what hsinet stores."""
