#!/bin/bash
# make sanitize: runs the tests with our code under the address and undefined-behaviour sanitizers,
# and fails on any report. It takes the variables of test.sh, and works in WORK_DIR/sanitized.

source "$(dirname "$0")/sandbox.sh"

# PostgreSQL is not rebuilt, so a script takes the server's place and loads the runtime. It spares
# initdb, which it would only slow down.
preload_runtime()
{
	local server=$bindir/postgres runtime

	runtime=$(gcc -print-file-name=libasan.so)
	[[ -e $runtime ]] || die "gcc has no libasan.so: install it."
	# Started by a library's call of malloc() within newlocale(), it would leave the locale locked.
	gcc -shared -fPIC -fsanitize=address -Wl,-z,initfirst -x c /dev/null -o "$bindir/start_early.so"
	runtime+=:$bindir/start_early.so
	[[ -e $server.plain ]] || mv "$server" "$server.plain"
	cat >"$server" <<-END
		#!/bin/sh
		case \$1 in --boot | --check | --single | -V | --version) ;; *) export LD_PRELOAD=$runtime ;; esac
		# A server frees little before it exits, and the frames of tasks must stay on their stacks.
		export ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 UBSAN_OPTIONS=print_stacktrace=1
		exec "$server.plain" "\$@"
	END
	chmod a+rx "$server"
}

WORK_DIR=$(realpath -m "${WORK_DIR:-$(default_work_dir)}/sanitized")
export WORK_DIR COPT="-O1 -fsanitize=address,undefined -fno-omit-frame-pointer ${COPT:-}"
(
	enter_sandbox
	preload_runtime
)

status=0
bash "$checkout/test/scripts/test.sh" || status=1
if grep -rE -A 12 --include='*.log' 'ERROR: AddressSanitizer|: runtime error: ' "$WORK_DIR/run"; then
	die "The sanitizers have reported the faults above."
fi
exit $status
