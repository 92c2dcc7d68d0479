# @package model
shrinkage: 0
