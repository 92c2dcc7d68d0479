_target_: hsinet.preprocessing.pipeline.Preprocess
keep: []  # ranges in nm, such as [[1100,1350],[1450,2400]]; empty keeps all
drop: []
scatter: null  # snv, msc or emsc; for networks, both puts the SNV beside the spectrum
detrend: null  # the degree of a polynomial baseline to subtract
derivative: null  # Savitzky-Golay: 0 smooths, 1 and 2 differentiate
window: 11  # bands, or a share of the spectrum such as 0.03; null is 0.02
order: 2
scale: true
max_bands: null  # networks only: average neighbours down to about so many bands
components: null  # networks only: go on with so many principal components
