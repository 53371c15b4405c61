# shellcheck shell=bash disable=SC2154 # Its variables are shared with the files beside it.
# Contests of a service and its client: long calls, short ones beside those, and encryption.

# service FABRIC ENCRYPT TEST...
service() { SPINWIRE_FABRIC=$1 SPINWIRE_ENCRYPT=$2 "$spinwire" run -n 2 -- "$costs" "${@:3}"; }

part_services() {
  local fabric way connections ways=(message request reply "bulk read" "bulk written" "kept request")
  for fabric in shm udp; do
    for way in "${!ways[@]}"; do enter "${ways[way]}" service $fabric false bulk "$way"; done
    if contest "service on $fabric, 64 MiB" MB/s; then
      for way in 1 2 3 4; do show "${ways[way]} / message" "$(median $way) / $(median 0)" '>= 0.9'; done
    fi
    for way in 1,1 2,1 5,1 5,2; do
      connections=${way#*,} way=${way%,*}
      enter "64 B call" service $fabric false beside "$way" "$connections"
      contest "service on $fabric, beside a ${ways[way]}, connections: $connections" ns || continue
      if [[ $fabric == shm ]]; then
        show "its median, in us" "$(median 0) / 1000" '<= 20'
      else
        show "its median / idle" "$(median 0) / $(median 0 2)" '<= 3'
      fi
      show "long calls / alone" "$(median 0 3) / $(median 0 4)" '>= 0.8'
    done
  done
  for way in 1 2 3 4; do enter "${ways[way]}" service udp auto bulk "$way"; done
  contest "service on udp, 64 MiB, encrypted" MB/s || true
  enter encrypted service udp auto calls
  enter plain service udp false calls
  if contest "service on udp, 8 B" ns; then show "encrypted / plain" "$(median 0) / $(median 1)" '<= 1.1'; fi
}
