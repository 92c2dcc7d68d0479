_target_: hsinet.preprocessing.pipeline.Preprocess
keep: []  # ranges in nm, such as [[1100,1350],[1450,2400]]; empty keeps all
drop: []
scatter: null  # snv, msc or emsc
detrend: null  # the degree of a polynomial baseline to subtract
derivative: null  # Savitzky-Golay: 0 smooths, 1 and 2 differentiate
window: 11  # bands; null suits it to the spectrum
order: 2
scale: true
components: null  # networks only: go on with so many principal components
