# Rscript make.R, in this folder: simulates small family trials (NAME.csv) and records lme4's fit of each (NAME.json).
suppressMessages(library(lme4))

simulate_trial <- function(families, blocks, trees, family_sd, plot_sd, lost) {
  trial <- expand.grid(tree = seq_len(trees), block = seq_len(blocks), family = seq_len(families))
  plot <- (trial$family - 1) * blocks + trial$block
  trial$y <- round(25 + rnorm(blocks)[trial$block] + rnorm(families, sd = family_sd)[trial$family] +
    rnorm(families * blocks, sd = plot_sd)[plot] + rnorm(nrow(trial)), 3)
  trial <- trial[runif(nrow(trial)) >= lost, ]
  data.frame(family = sprintf("F%02d", trial$family), block = paste0("B", trial$block), y = trial$y)
}

# The diagonal of the inverse of the whole mixed-model equations, from lme4's own factors of them.
prediction_error_variances <- function(fit) {
  lambda <- getME(fit, "Lambda")
  spherical <- getME(fit, "Z") %*% lambda
  random <- seq_len(ncol(spherical))
  equations <- as.matrix(crossprod(cbind(spherical, getME(fit, "X"))))
  diag(equations)[random] <- diag(equations)[random] + 1
  pev <- sigma(fit)^2 * diag(as.matrix(lambda %*% solve(equations)[random, random] %*% t(lambda)))
  term <- which(names(getME(fit, "cnms")) == "family")
  pev[(getME(fit, "Gp")[term] + 1):getME(fit, "Gp")[term + 1]]
}

record <- function(name, trial, formula = y ~ block + (1 | family) + (1 | family:block)) {
  write.csv(trial, paste0(name, ".csv"), row.names = FALSE, quote = FALSE)
  control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10), check.conv.singular = "ignore")
  fit <- lmer(formula, trial, control = control)
  variances <- unlist(VarCorr(fit))
  blups <- ranef(fit)$family
  number <- function(x) sprintf("%.10g", x)
  text <- function(x) paste0('"', x, '"')
  array <- function(x) paste0("[", paste(x, collapse = ", "), "]")
  answer <- c(
    lme4 = text(packageVersion("lme4")),
    formula = text(deparse(formula)),
    var_group = number(variances[["family"]]),
    var_group_block = number(sum(variances[names(variances) == "family:block"])),
    var_residual = number(sigma(fit)^2),
    h2 = number(4 * variances[["family"]] / (sum(variances) + sigma(fit)^2)),
    reml_deviance = number(REMLcrit(fit)),
    group = array(text(rownames(blups))),
    blup = array(number(blups[, 1])),
    pev = array(number(prediction_error_variances(fit)))
  )
  writeLines(c("{", paste0("  ", text(names(answer)), ": ", answer, collapse = ",\n"), "}"), paste0(name, ".json"))
}

set.seed(1)
record("balanced", simulate_trial(12, 3, 3, 0.7, 0.6, 0))
unbalanced <- simulate_trial(16, 3, 4, 0.7, 0.6, 0.35)
record("unbalanced", unbalanced[unbalanced$family != "F01" | unbalanced$block == "B1", ])
record("single_tree_plots", simulate_trial(15, 6, 1, 0.7, 0, 0.1), y ~ block + (1 | family))

# Equal plot means within a family, once blocks are allowed for, put the family-by-block variance at zero.
level_plots <- simulate_trial(12, 2, 4, 0.7, 0, 0)
additive <- fitted(lm(y ~ family + block, level_plots))
level_plots$y <- round(additive + level_plots$y - ave(level_plots$y, level_plots$family, level_plots$block), 3)
record("no_plot_variance", level_plots)
