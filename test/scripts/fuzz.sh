#!/bin/bash
# make fuzz: a long run of the frame decoder's fuzz test, under the sanitizers. Besides the variables
# of test.sh:
#
#   REPLICATE_FUZZ  how many times the rounds of make test; by default, 20
#   REPLICATE_SEED  by default, a random one

export REPLICATE_FUZZ=${REPLICATE_FUZZ:-20} REPLICATE_SEED=${REPLICATE_SEED:-$RANDOM}
echo "REPLICATE_SEED=$REPLICATE_SEED"
TESTS=test/t/321_fuzz.pl exec bash "$(dirname "$0")/sanitize.sh"
