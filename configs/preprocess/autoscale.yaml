# Centre and scale each band. The other files in this folder start from these settings.
_target_: hsinet.preprocessing.pipeline.Preprocess
keep: []  # ranges in nm to use, such as [[1100,1350],[1450,2400]]; empty uses all bands
drop: []  # ranges in nm to leave out
scatter: null  # scatter correction: snv, msc or emsc; for networks, the value both uses the spectrum and its SNV
detrend: null  # the degree of a polynomial baseline to subtract
derivative: null  # Savitzky-Golay filter: 0 smooths, 1 and 2 give the first and second derivative
window: 11  # the filter's width: an odd number of bands, or a share of the spectrum such as 0.03; null is 0.02
order: 2  # the degree of the filter's polynomial
scale: true  # divide each band by its standard deviation
max_bands: null  # for networks: average neighbouring bands until about this many are left
components: null  # for networks: replace the bands by this many principal components
