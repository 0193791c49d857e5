#!/bin/sh
# Gradient descent on (x - 3)^2. It can be preempted at any step, and goes on from that step.
rate=$1 steps=$2
state=$TRIALYARD_CHECKPOINT_DIR/state

step=0 x=0
if [ -f "$state" ]; then
    last=$(tail -n 1 "$state")
    step=${last% *} x=${last#* }
    echo "going on from step $step"
fi

# The signal reaches the script's children too, so a step that it cuts short is thrown away.
trap 'asked=1' TERM
while [ "$step" -lt "$steps" ]; do
    sleep 0.1
    x=$(awk -v x="$x" -v rate="$rate" 'BEGIN { printf "%.17g", x - rate * 2 * (x - 3) }')
    loss=$(awk -v x="$x" 'BEGIN { printf "%.6g", (x - 3) ^ 2 }')
    [ -z "$asked" ] || exit 143
    step=$((step + 1))
    echo "$step $x" >> "$state"
    echo "{\"step\": $step, \"loss\": $loss}" >> "$TRIALYARD_REPORT_FILE"
done
