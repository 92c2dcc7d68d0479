# The tables of docs/accuracy.md: hsinet benchmark --suite benchmarks/accuracy.yaml
folder: ../../shared/data  # not part of the repository; the page names each table's source
seeds: 3
overrides: [benchmark.inputs=null]  # each model as train runs it

models:
  - pls
  - auto
  - {name: auto_high, model: auto, overrides: [model.effort=high]}
  - mlp
  - conv1d
  - mlp_blend
  - wide_cnn
  - deepspectra
  - resnet
  - transformer
  - gru

tables:
  - name: Tecator
    table: benchmarks/tecator/data.csv.gz
    target: fat
    where: &tecator {split: [train, test]}
    test: split=test
    group: none
    published:
      fat:
        score: 0.36
        citation: Thodberg (1995), a Bayesian network with automatic relevance determination, as quoted by StatLib.
  - {name: Tecator, table: benchmarks/tecator/data.csv.gz, target: protein, where: *tecator, test: split=test, group: none}
  - name: Tecator
    table: benchmarks/tecator/data.csv.gz
    target: moisture
    where: *tecator
    test: split=test
    group: none
    published:
      moisture:
        score: 0.82
        citation: NIRBENCH-DL v0.1 (DeepLightLab), TabPFN-3.5. A public leaderboard, of which only the PLS and TabPFN rows were read.

  - {name: NIRsoil, table: benchmarks/nirsoil/data.csv.gz, target: Nt, test: split=test, group: none, overrides: [outliers=keep]}
  - name: NIRsoil
    table: benchmarks/nirsoil/data.csv.gz
    target: Ciso
    test: split=test
    group: none
    overrides: [outliers=keep]
    published:
      Ciso:
        score: 0.4515
        citation: Ramirez-Lopez et al., a worked example of resemble 3.0.0, LOCAL with 80 neighbours.
  - name: NIRsoil
    table: benchmarks/nirsoil/data.csv.gz
    target: CEC
    test: split=test
    group: none
    overrides: [outliers=keep]
    published:
      CEC:
        score: 3.423
        citation: Ramirez-Lopez et al., a worked example of resemble 3.0.0, neighbours by PLS distance.

  - name: Corn m5
    table: benchmarks/corn/data.csv.gz
    target: oil
    where: instrument=m5
    test: split=test
    group: none
    published:
      oil:
        score: 0.02348
        citation: CIRAD's benchmark of tabular foundation models for NIR, PLS, from the group's table in GBeurier/nirs4all-aom.
  - {name: Corn m5, table: benchmarks/corn/data.csv.gz, target: protein, where: instrument=m5, test: split=test, group: none}
  - name: Corn m5
    table: benchmarks/corn/data.csv.gz
    target: starch
    where: instrument=m5
    test: split_starch=test
    group: none
    published:
      starch:
        score: 0.06403
        citation: CIRAD's benchmark, TabPFN with a search over preprocessing, from the same table.

  - name: Tablets
    table: benchmarks/tablets_idrc2002/data.csv.gz
    target: assay
    where: {instrument: 1, split: [train, test]}
    test: split=test
    group: none
    overrides: [outliers=keep]

  - {name: Crop leaves, table: tables/ely_crops_leaf/data.csv.gz, target: nitrogen, group: species, overrides: [split.folds=4]}
  - {name: Crop leaves, table: tables/ely_crops_leaf/data.csv.gz, target: lma, group: species, overrides: [split.folds=4]}
  - {name: Cassava, table: tables/cassava_ikeogu/data.csv.gz, target: dmc, group: none, overrides: [split.folds=3]}
  - {name: Cassava, table: tables/cassava_ikeogu/data.csv.gz, target: tcc, group: none, overrides: [split.folds=3]}
  - {name: Wheat, table: tables/wheat_cimmyt_htp/data.csv.gz, target: yield_e1, group: trial, overrides: [split.folds=3]}

  - name: Indian Pines
    table: benchmarks/indian_pines/data.csv.gz
    target: class
    test: split=test
    group: none
    overrides: [task=classification]
  - {name: Lemon myrtle, table: tables/lemon_myrtle_rust/data.csv.gz, target: status, group: none}
