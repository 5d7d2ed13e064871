#!/usr/bin/env bash
# Checks and measures nearkv on this host's GPU, and writes one results file and its report.
# It needs bash 4.2, coreutils, grep and sed. README.md, beside it in the kit, is the manual.
set -uo pipefail

kit=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
format_version=1 # rises when a JSON key goes or changes its meaning
budget=565       # seconds for all stages and their grace, which leaves 5 of 9.5 minutes to this script
grace=3          # seconds for a stage to report what it has, once it is told to stop
kept_bytes=262144
default_output=gpu-kit-results
unset tag # which only a stage may set
names=() reserves=() limits=()

stage() { names+=("$1") reserves+=("$2") limits+=("$3"); }

# ---- The stages, in the order in which they run ----
#
# To add one, write `stage NAME LEAST MOST` and a function stage_NAME here. LEAST seconds are
# kept for it, and it may take up to MOST of the time that is not kept for later stages.
# It runs under `set -e`, in an empty folder. It may end with `skip REASON` or `degrade REASON`, and
# write an indented JSON object to $result. $nearkv is the program, $limit the seconds that it has,
# and $tiny is not empty under --tiny.

stage host 10 15
stage_host() {
	uname -srm
	grep -s PRETTY_NAME /etc/os-release || true
	getconf GNU_LIBC_VERSION || true
	grep -m1 'model name' /proc/cpuinfo || true
	echo "CPUs: $(nproc)"
	grep -E 'MemTotal|MemAvailable' /proc/meminfo
	grep -s . /sys/devices/system/node/node*/cpulist /sys/fs/cgroup/{cpu,memory}.max || true
	env | grep -E '^(NEARKV_(LIB[A-Z]+|ISA)|STANDIN_[A-Z_]+|CUDA_(HOME|VISIBLE_DEVICES))=' || true
	echo "program: ${nearkv##*/}"
	if command -v nvidia-smi; then nvidia-smi || true; else echo "there is no nvidia-smi"; fi
	need_device
}

stage ceilings 10 15
stage_ceilings() {
	need_device
	"$nearkv" bench device --device cuda --json --ceilings-only ${tiny:+--copy-memory 1MiB --matmul-size 128} >"$result"
}

stage kernels 55 110
stage_kernels() {
	need_device
	if lacks_cublas && [[ ${NEARKV_LIBCUBLAS:-none} == none ]]; then skip "$no_cublas"; fi
	device_tests
}

stage kernels-own-matmul 40 55
stage_kernels-own-matmul() {
	need_device
	local again # the kills and stalls take long, and do not depend on the matmul
	lacks_cublas || again='^TestKillsAndStalls'
	NEARKV_LIBCUBLAS=none device_tests "${again:-}"
}

stage bench 50 80
stage_bench() {
	bench
	field model "$result" >"$work/shape"
	if lacks_cublas; then degrade "$no_cublas"; fi
}

# With so short a context, the device waits at every layer for little but the round trip.
stage bench-hand-off 20 40
stage_bench-hand-off() {
	local how flags=(--offload-ratio 1 --batch-sizes 1,8)
	[[ $tiny ]] || flags+=(llama-3.2-1b --context 32 --prefill-tokens 32)
	XDG_CACHE_HOME=$PWD bench "${flags[@]}"
	how=$(field hand_off "$result")
	[[ $how == 'the device rings the workers' ]] || degrade "hand-offs go $how"
}

stage transformers 55 100
stage_transformers() {
	need_python transformers
	need_device
	python3 "$kit/random_checkpoint.py" model ${tiny:+--tiny}
	python3 "$kit/accuracy.py" "$nearkv" model --device cuda --workers 1 --random-prompts --json "$result"
	# In 16 bits, near ties keep tokens from being the same with and without drafts, so those are held to the same bar.
	python3 "$kit/accuracy.py" "$nearkv" model --device cuda --workers 1 --random-prompts --ratios 1 \
		--speculative-config '{"method": "self", "fixed_length": true, "num_speculative_tokens": 3, "resident_tokens": 160}'
}

# Its weights are llama.cpp's usual mix of 4 and 6 bits, and its decode is set against the ceiling for their encoded size.
stage bench-quantised 25 50
stage_bench-quantised() { tag=:Q4_K_M bench --batch-sizes 1,8,32; }

stage bench-fp8 25 50
stage_bench-fp8() { bench --kv-cache-dtype fp8 --batch-sizes 1,8,32; }

stage bench-speculation 20 40
stage_bench-speculation() { bench --draft-tokens 7 --batch-sizes 1,8; }

stage bench-eager 25 50
stage_bench-eager() { bench --enforce-eager --batch-sizes 1,8,32; }

stage bench-own-matmul 30 65
stage_bench-own-matmul() { NEARKV_LIBCUBLAS=none bench --batch-sizes 1,8,32; }

stage peer-transformers 40 70
stage_peer-transformers() { time_peer transformers; }

# vLLM takes minutes to compile and capture a model, so a host that has it gets that time on top.
if python3 -c 'from importlib.metadata import version; version("vllm")' &>/dev/null; then
	stage peer-vllm 245 245
	budget=$((budget + 240))
else
	stage peer-vllm 5 5
fi
stage_peer-vllm() { time_peer vllm; }

# It is last, so that it has whatever the others leave, and it plans its runs to end in time.
# They share one calibration, made now and left nowhere.
stage strategies 107 560
stage_strategies() {
	need_device
	XDG_CACHE_HOME=$PWD "$nearkv" bench strategies --device cuda --json --time-limit "$((limit - 10))s" \
		${tiny:+tiny --num-prompts 4 --input-len 24 --output-len 4 --device-kv-tokens 64 --rounds 1} >"$result"
}

# ---- What stages share ----

no_cublas="cuBLAS did not load: set CUDA_HOME, or NEARKV_LIBCUBLAS to its file"

# A skipped stage has not done all of its work. A degraded one has, and found that nearkv falls back on something slower.
skip() { end_as skipped "$1"; }
degrade() { end_as degraded "$1"; }

end_as() {
	echo "$1 $2" >"$work/reason"
	exit 0
}

# field prints the string that key $1 has in the indented JSON of file $2.
field() { sed -n -E "s/^ *\"$1\": \"(.*)\",?\$/\1/p" "$2"; }

lacks_cublas() { grep -q 'own matmul' "$work/device"; }

# need_python skips the stage unless python3 has PyTorch and package $1.
need_python() {
	command -v python3 || skip "there is no python3 on the PATH"
	python3 -c "from importlib.metadata import version as v; print('torch', v('torch'), '$1', v('$1'))" \
		2>&1 | tail -n 1 | tee versions || skip "python3 lacks PyTorch or $1"
	if grep -q 'transformers [0-4]\.' versions; then skip "transformers is older than version 5"; fi
	export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 PYTHONUNBUFFERED=1
}

# need_device fails unless the CUDA device works, and learns its name for the results.
need_device() {
	[[ ! -s $work/device ]] || return 0
	"$nearkv" bench device --device cuda --json --ceilings-only --copy-memory 64KiB --matmul-size 64 >probe.json 2>probe.log ||
		{ cat probe.log && return 1; }
	field dtype probe.json >"$work/dtype"
	sed -n 's/^  "device": \(".*"\),$/\1/p' probe.json | tee "$work/device"
}

# The ABI tests need a toolkit and the sources. The two parts that --tiny leaves out are slow on the stand-in.
# Only a test that says it needs the stand-in may skip itself.
# device_tests runs all but those that $1 matches.
device_tests() {
	local skipped excused
	NEARKV_NEED_GPU=1 "$kit/cuda.test" -test.v -test.skip "^TestABI${1:+|$1}${tiny:+|^TestKillsAndStalls|^TestASteadyStep|^TestConformance/(attention|models|fp8)}" 2>&1 | tee tests.log
	skipped=$(grep -c -e '--- SKIP' tests.log || true)
	excused=$(grep -c -E '\.go:[0-9]+: .*needs the stand-in' tests.log || true)
	((skipped <= excused)) || skip "of the tests, $((skipped - excused)) did not run: see SKIP in the output"
	grep -q -e '--- PASS: TestConformance ' tests.log || skip "the kernels' tests did not run"
}

# time_peer times $1 on the shape that the bench stage chose.
time_peer() {
	local shape=llama-3-8b device=cuda
	need_python "$1"
	need_device
	[[ ! $tiny ]] || shape=tiny
	[[ ! -s $work/shape ]] || shape=$(<"$work/shape")
	if grep -q stand-in "$work/device"; then
		[[ $1 != vllm ]] || skip "vLLM cannot run on the stand-in"
		device=cpu
	elif ! python3 -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
		skip "python3's PyTorch cannot use the GPU"
	fi
	python3 "$kit/time_peer.py" "$1" "$kit/shapes/$shape.json" --device "$device" --dtype "$(<"$work/dtype")" --json "$result" \
		${tiny:+--context 16 --decode-steps 3 --prefill-tokens 64}
}

# bench quantises its shape if $tag is set.
bench() {
	local model=${tiny:+tiny}${tag:-}
	need_device
	"$nearkv" bench device --device cuda --json "$@" ${model:+"$model"} \
		${tiny:+--context 16 --decode-steps 3 --prefill-tokens 64 --copy-memory 1MiB --matmul-size 128} >"$result"
}

# ---- The results file ----

# quote prints its input as a JSON string. What is not text becomes U+FFFD.
quote() {
	local more='[\x80-\xbf]'
	local utf8="[\xc2-\xdf]$more|\xe0[\xa0-\xbf]$more|[\xe1-\xec\xee\xef]$more{2}|\xed[\x80-\x9f]$more"
	utf8+="|\xf0[\x90-\xbf]$more{2}|[\xf1-\xf3]$more{3}|\xf4[\x80-\x8f]$more{2}"
	printf '"'
	# Bytes 1 and 2 bracket each stray byte, since sed cannot replace only one side of an alternation.
	LC_ALL=C tr '\000-\010\013\014\016-\037' '[\377*]' | LC_ALL=C tr '\n' '\003' | LC_ALL=C sed -E \
		-e 's/["\]/\\&/g; s/\x03/\\n/g; s/\t/\\t/g; s/\r/\\r/g' \
		-e "s/($utf8)|([\x80-\xff])/\1\x01\2\x02/g" -e 's/\x01\x02//g; s/\x01.\x02/\\ufffd/g'
	printf '"'
}

text() { printf %s "$1" | quote; }

# record sets the entry of stage $1 to status $2, with reason $3, after $4 milliseconds.
record() {
	local log=$work/$1.log json=$work/$1.json millis=${4:-0} size
	statuses[$1]=$2
	size=$(wc -c <"$log")
	{
		printf '{"name": "%s", "status": "%s", "reason": %s, "commit": %s, ' "${names[$1]}" "$2" "$(text "${3:-}")" "$commit"
		printf '"seconds": %d.%03d, "limit_seconds": %d, "output": ' $((millis / 1000)) $((millis % 1000)) "${limits[$1]}"
		{
			((size <= kept_bytes)) || echo "[the first $((size - kept_bytes)) bytes are left out]"
			tail -c "$kept_bytes" "$log"
		} | quote
		printf ', "result": '
		# Only an object that was written to its end has an unindented last brace.
		if [[ -s $json && $(tail -n 1 "$json") == '}' ]]; then cat "$json"; else echo null; fi
		printf '}'
	} >"$work/$1.entry"
}

# claim creates the results file, so that no other run can take its name. The default name is numbered until it is free.
claim() {
	local number=1
	if [[ ! $output ]]; then
		output=$default_output.json
		while [[ -e $output || -L $output ]]; do output=$default_output-$((++number)).json; done
	fi
	[[ ! -s $output ]] || die "$output exists, and is left as it is: choose another --output"
	[[ -e $output ]] || (set -o noclobber && : >"$output") || die "cannot write $output: choose another --output"
}

# save replaces the results file in one step, so that it is whole whenever the run ends.
save() {
	local i separator='' device=null
	[[ ! -s $work/device ]] || device=$(<"$work/device")
	{
		printf '{"format_version": %d, "status": "%s", "commit": %s, "date": "%s", ' "$format_version" "$1" "$commit" "$began"
		printf '"device": %s, "tiny": %s, "seconds": %d, "stages": [\n' "$device" "${tiny:-false}" "$SECONDS"
		for i in "${chosen[@]}"; do
			printf %s "$separator"
			cat "$work/$i.entry"
			separator=$',\n'
		done
		printf '\n]}\n'
	} >"$output.$$.partial" && mv -f -- "$output.$$.partial" "$output" || die "cannot write $output: choose another --output"
}

# report draws the results beside their file. They are what matters, so its failure changes no status.
report() {
	local page
	page=$(dirname -- "$output")/report.html
	"$nearkv" bench report --out "$page" -- "$output" ||
		echo "$page was not written: run 'nearkv bench report' on the results elsewhere"
}

# ---- Running ----

die() {
	echo "run.sh: $1" >&2
	exit 2
}

usage() {
	echo "Usage: run.sh [--tiny] [--output FILE] [STAGE...]"
	echo "  --tiny         rehearse at tiny sizes"
	echo "  --output FILE  a new file for the results (default $default_output.json, or the next free number); report.html goes beside it"
	echo "Stages, all by default: ${names[*]}"
}

set_output() {
	output=$1
	[[ $output && $output != */ && ! -L $output && (-f $output || ! -e $output) ]] || die "--output '$output' must name a plain file"
}

parse() {
	local i name wanted=' ' total=0
	output='' tiny='' chosen=()
	while (($#)); do
		case $1 in
		-h | --help) usage && exit 0 ;;
		--tiny) tiny=true ;;
		--output=*) set_output "${1#*=}" ;;
		--output) set_output "${2:-}" && shift ;;
		*)
			for name in "${names[@]}" ''; do [[ $1 != "$name" ]] || break; done
			[[ $name ]] || die "'$1' is neither a stage nor an option"$'\n'"$(usage)"
			wanted+="$name "
			;;
		esac
		shift
	done
	for i in "${!names[@]}"; do
		[[ $wanted != ' ' && $wanted != *" ${names[i]} "* ]] || chosen+=("$i")
		total=$((total + reserves[i] + grace))
	done
	((total < budget)) || die "$total s are kept for the stages, and there are only $budget s: keep less for one"
}

# allot lowers the limit of stage $1 to the time that is left, less what is kept for later stages.
allot() {
	local i left=$((budget - SECONDS - grace))
	for i in "${chosen[@]}"; do ((i <= $1)) || left=$((left - reserves[i] - grace)); done
	((left >= 1)) || left=1 # to timeout, 0 is no limit
	((limits[$1] <= left)) || limits[$1]=$left
}

# run_stage runs a stage in a process group of its own, which timeout makes, and records its end.
run_stage() {
	local i=$1 start code millis status=passed reason=''
	local result=$work/$i.json limit=${limits[$1]}
	mkdir "$work/$i" && : >"$work/reason"
	start=$(date +%s%N)
	# With a trap, the stage's shell waits for its command to end, instead of dying first.
	timeout -k "$grace" "$limit" "$BASH" -euo pipefail -c "$(declare -f; declare -p kit work nearkv tiny result limit no_cublas)
		trap 'exit 143' TERM; cd \"\$work/$i\"; stage_${names[i]}" </dev/null >"$work/$i.log" 2>&1 &
	running=$!
	[[ ! $interrupted ]] || kill -TERM "$running"
	wait "$running" 2>/dev/null
	code=$?
	[[ ! $interrupted ]] || wait "$running" 2>/dev/null # a signal ends the first wait early
	kill -KILL -- "-$running" 2>/dev/null               # nothing may hold the GPU during the next stage
	running='' millis=$((($(date +%s%N) - start) / 1000000))
	rm -rf "${work:?}/$i"

	if [[ $interrupted ]]; then
		status=interrupted
	elif ((code != 0 && millis >= 1000 * limit)); then
		status=timed_out reason="it was stopped after $limit s"
	elif ((code != 0)); then
		status=failed reason="exit status $code"
	elif [[ -s $work/reason ]]; then
		read -r status reason <"$work/reason"
	fi
	record "$i" "$status" "$reason" "$millis"
	summary+=$(printf '%-20s %-11s %3d s  %s' "${names[i]}" "$status" $((millis / 1000)) "$reason")$'\n'
}

main() {
	local i verdict=passed summary='' statuses=()
	parse "$@"
	[[ -f $kit/COMMIT ]] || die "run the copy of this script that is in the kit: 'make gpu-kit' builds that"
	commit=$(text "$(<"$kit/COMMIT")") began=$(date -u +%Y-%m-%dT%H:%M:%SZ) running='' interrupted=''
	work=$(mktemp -d) && work=$(cd "$work" && pwd) || die "set TMPDIR to a folder that can be written"
	trap 'rm -rf "$work"' EXIT
	trap 'interrupted=true; [[ ! $running ]] || kill -TERM "$running"' INT TERM HUP PIPE
	claim

	# The first build reads the GPU's telemetry, and needs as new a glibc as the host that built it.
	nearkv=$kit/nearkv
	"$nearkv" --help &>/dev/null || nearkv=$kit/nearkv-nocgo

	for i in "${chosen[@]}"; do : >"$work/$i.log" && record "$i" not_run; done
	for i in "${chosen[@]}"; do
		[[ ! $interrupted ]] || break
		allot "$i"
		record "$i" running && save incomplete
		echo "== ${names[i]} (at most ${limits[i]} s)"
		run_stage "$i"
		tail -n 12 "$work/$i.log"
		case ${statuses[i]} in
		passed) ;;
		skipped | degraded) [[ $verdict == failed ]] || verdict=partial ;;
		*) verdict=failed ;;
		esac
	done
	[[ ! $interrupted ]] || verdict=incomplete
	save "$verdict"
	echo "== report"
	report
	printf '\n%s%s: the results are in %s\n' "$summary" "$verdict" "$output"
	[[ $verdict != partial ]] || return 3
	[[ $verdict == passed ]]
}

# Tests source this file, to run stages of their own.
if [[ ${BASH_SOURCE[0]} == "$0" ]]; then main "$@"; fi
