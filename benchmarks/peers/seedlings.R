# The seedling recipe in base R, calibrating only the pixels that pass the index. Prints its seconds, then the spectra.
folder <- commandArgs(TRUE)[1]
started <- proc.time()[["elapsed"]]
read <- function(name, lines) {  # BIL: sample, band, line
  file <- file.path(folder, name)
  values <- readBin(readBin(file, "raw", file.size(file)), "integer", 650 * 394 * lines, size = 2, signed = FALSE)
  dim(values) <- c(650, 394, lines)
  values
}
dark <- rowMeans(read("DARKREF.img", 5), dims = 2)
gain <- 1 / (rowMeans(read("WHITEREF.img", 5), dims = 2) - dark)
start <- as.matrix(read.table(file.path(folder, "85centroids.txt"))) / 10000
cube <- read("pot0.img", 620)
band <- function(b) (cube[, b, ] - dark[, b]) * gain[, b]
passed <- 1.2 * (2.5 * (band(255) - band(196)) - 1.3 * (band(255) - band(94))) >= 0.15
spectra <- c()
for (box in list(list(300:650, 1:310), list(40:300, 110:500), list(300:650, 310:620))) {
  at <- which(passed[box[[1]], box[[2]]], arr.ind = TRUE)
  samples <- box[[1]][at[, 1]]
  first <- samples + 650 * 394 * (box[[2]][at[, 2]] - 1)
  pixels <- vapply(1:394, function(b) (cube[first + 650 * (b - 1)] - dark[samples, b]) * gain[samples, b], first)
  labels <- suppressWarnings(kmeans(pixels, start, iter.max = 10, algorithm = "Lloyd"))$cluster
  spectra <- c(spectra, colMeans(pixels[labels <= 23, ]))
}
cat(proc.time()[["elapsed"]] - started, spectra)
