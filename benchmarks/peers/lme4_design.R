# Rscript lme4_design.R TRIAL.csv FORMULA: every column but y is a factor, and the groups are in the column "group".
# Prints lme4's seconds, the variances in ascending order, and the groups' BLUPs in their order in the file.
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE)
trial <- read.csv(arguments[1], colClasses = "factor")
trial$y <- as.numeric(as.character(trial$y))
control <- lmerControl(calc.derivs = FALSE, check.conv.singular = "ignore")
work <- function() {
  fit <- lmer(as.formula(arguments[2]), trial, control = control)
  blups <- ranef(fit, condVar = FALSE)$group[as.character(unique(trial$group)), 1]
  c(sort(c(unlist(VarCorr(fit)), sigma(fit)^2)), blups)
}
invisible(lmer(Reaction ~ Days + (1 | Subject), sleepstudy))  # load what lme4 loads lazily
seconds <- c()
while (length(seconds) < 5 && sum(seconds) < 2) {
  started <- Sys.time()
  answer <- work()
  seconds <- c(seconds, as.numeric(Sys.time() - started, units = "secs"))
}
cat(min(seconds), answer)
