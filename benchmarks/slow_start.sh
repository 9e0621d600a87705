# A simulated tool: it starts in $1 seconds, takes $2 for each line, and writes only at its end.
echo "${CUDA_VISIBLE_DEVICES:-none}" >>starts
lines=$(cat)
sleep "$(echo "$lines" | awk -v start="$1" -v each="$2" 'END {print start + each * NR}')"
echo "$lines"
