#!/bin/bash
# make soak: replicates a bank while things go wrong. Besides the variables of sandbox.sh:
#
#   MODE            "faults" (the default): no transaction may be lost, doubled, torn or reordered
#                   "steady": no faults; memory, connections and tables may not grow
#   FAULTS          how many; by default, 1000
#   MINUTES         how long the steady load runs; by default, 30. In the first few, caches still grow.
#   RATE            its transactions a second; by default, 200
#   REPLICATE_SEED  chooses the faults and their order; by default, 1

source "$(dirname "$0")/packages.sh"

for name in FAULTS MINUTES RATE; do
	[[ ${!name:-1} =~ ^[1-9][0-9]*$ ]] || die "$name must be a whole number above zero."
done
case ${MODE:-faults} in
	faults) export TESTS=test/t/310_soak.pl REPLICATE_SOAK_FAULTS=${FAULTS:-1000} ;;
	steady)
		export TESTS=test/t/311_steady_load.pl
		export REPLICATE_SOAK_MINUTES=${MINUTES:-30} REPLICATE_SOAK_RATE=${RATE:-200}
		;;
	*) die "MODE must be \"faults\" or \"steady\"." ;;
esac
exec bash "$checkout/test/scripts/test.sh"
