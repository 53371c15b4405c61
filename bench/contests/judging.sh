# shellcheck shell=bash disable=SC2154 # scripts/compare sets what this only reads.
# Running programs in turns, and holding their figures against targets.

names=() commands=() verdicts=()

give_up() {
  say "$*"
  exit 2
}

# enter NAME COMMAND...: adds a program to the next contest. It prints its figures on one line.
enter() {
  names+=("$1") commands+=("$(printf '%q ' "${@:2}")")
}

# contest TITLE UNIT: runs those that were entered. It fails if TITLE was not asked for.
contest() {
  local run who
  open_contest "$1" || return 1
  for ((run = 0; run < runs; run++)); do
    for who in "${!entrants[@]}"; do
      eval "${entries[who]}" </dev/null >>"$scratch/figures$who" || give_up "$title: ${entrants[who]} failed"
    done
  done
  close_contest "$2"
}

open_contest() {
  title=$1 entrants=("${names[@]}") entries=("${commands[@]}") names=() commands=()
  rm -f "$scratch"/figures*
  [[ $title =~ $only ]]
}

close_contest() {
  local who sorted
  unit=$1
  echo "$title, in $unit: median (least to most)"
  for who in "${!entrants[@]}"; do
    [[ $(wc -l <"$scratch/figures$who") == "$runs" && $(grep -cE '^[0-9.]+( [0-9.]+)*$' "$scratch/figures$who") == "$runs" ]] ||
      give_up "$title: ${entrants[who]} printed: $(cat "$scratch/figures$who")"
    mapfile -t sorted < <(column_of "$who" 1)
    printf '  %-32s %10.0f  (%.0f to %.0f)\n' "${entrants[who]}" "$(median "$who")" "${sorted[0]}" "${sorted[-1]}"
  done
}

column_of() { cut -d ' ' -f "$2" "$scratch/figures$1" | sort -g; }

# median WHO [COLUMN]: of the last contest. With an even number of runs, it is between the two.
median() {
  column_of "$1" "${2:-1}" | awk '{ at[NR] = $1 } END { printf "%f\n", (at[int((NR + 1) / 2)] + at[int(NR / 2) + 1]) / 2 }'
}

# The best median among the MPIs of the last contest.
best_peer() {
  local who
  for who in "${!entrants[@]}"; do
    [[ ${entrants[who]} != *" MPI"* ]] || median "$who"
  done | sort -g | if [[ $unit == ns ]]; then sed -n 1p; else sed -n '$p'; fi
}

calculate() { awk "BEGIN { printf \"%f\n\", $1 }"; }

# show NAME FORMULA ['<= BOUND' | '>= BOUND']
show() {
  local value verdict=''
  value=$(calculate "$2") || give_up "$title: cannot work out $2"
  if [[ ${3:-} ]]; then
    awk "BEGIN { exit !($value $3) }" && verdict=met || verdict=MISSED
    verdicts+=("$(printf '%-6s %s: %s is %.2f, target %s' $verdict "$title" "$1" "$value" "$3")")
  fi
  printf '  %-32s %13.2f%s\n' "$1" "$value" "${3:+  target $3: $verdict}"
}

against_peers() { show "spinwire / best peer" "$(median 0) / $(best_peer)" "${1:-}"; }

# Says in how many turns spinwire took less time than the best peer. About half of them is a tie.
count_turns_won() {
  local who best
  best=$(best_peer)
  for who in "${!entrants[@]}"; do
    [[ ${entrants[who]} != *" MPI"* || $(median "$who") != "$best" ]] || break
  done
  awk 'NR == FNR { own[FNR] = $1; next } { won += own[FNR] < $1 }
    END { printf "  %-32s %10d  of %d\n", "turns won against that peer", won, FNR }' "$scratch/figures0" "$scratch/figures$who"
}

sum_up() {
  [[ ${unit:-} ]] || give_up "no contest of ${parts[*]} has a title that matches $only"
  ((${#verdicts[@]})) || return 0
  printf '\n'
  printf '%s\n' "${verdicts[@]}"
  [[ ${verdicts[*]} != *MISSED* ]]
}
