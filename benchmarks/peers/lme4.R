# Rscript lme4.R TRIAL.csv FORMULA: fits y, and every other column named y..., in each draw if there is such a column.
# Each is fitted in full: refit is quicker, but stays at a variance of zero if the fit before it ended there.
# Prints lme4's seconds, each fit's family share of the variance, and the last fit's BLUPs in the families' order.
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE)
trial <- read.csv(arguments[1], colClasses = c(family = "factor", block = "factor"))
traits <- grep("^y[0-9]*$", names(trial), value = TRUE)
control <- lmerControl(calc.derivs = FALSE, check.conv.singular = "ignore")
draws <- if (is.null(trial$draw)) list(trial) else split(trial, trial$draw)
share <- function(fit) {
  parts <- unlist(VarCorr(fit))
  parts[["family"]] / (sum(parts) + sigma(fit)^2)
}
work <- function() {
  shares <- c()
  for (draw in draws) {
    for (name in traits) {
      draw$y <- draw[[name]]
      fit <- lmer(as.formula(arguments[2]), draw, control = control)
      shares <- c(shares, share(fit))
    }
  }
  c(shares, ranef(fit, condVar = FALSE)$family[as.character(unique(trial$family)), 1])
}
invisible(lmer(Reaction ~ Days + (1 | Subject), sleepstudy))  # load what lme4 loads lazily
seconds <- c()
while (length(seconds) < 5 && sum(seconds) < 2) {
  started <- Sys.time()
  answer <- work()
  seconds <- c(seconds, as.numeric(Sys.time() - started, units = "secs"))
}
cat(min(seconds), answer)
