# @package model
trees: 1000
