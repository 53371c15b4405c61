# Draws the file ARG1, which has a column of sizes and one of latencies in ns for each program.
set terminal svg size 720,400 font "sans-serif,13" background "white"
set title "Shared memory: one-way latency (lower is better)"
set logscale x 2
set logscale y 10
set xrange [1:4194304]
set xtics ("1 B" 1, "16 B" 16, "256 B" 256, "4 KiB" 4096, "64 KiB" 65536, "1 MiB" 1048576) nomirror
set ytics ("100 ns" 1e2, "1 µs" 1e3, "10 µs" 1e4, "100 µs" 1e5, "1 ms" 1e6) nomirror
set border 3
set grid ytics linecolor "#cccccc"
set key top left Left reverse
stats ARG1 skip 1 nooutput
plot for [at=3:STATS_columns] ARG1 using 1:at with lines linewidth 1.5 linetype at - 1 dashtype at - 1 title columnhead, \
  ARG1 using 1:2 with linespoints linewidth 2.5 pointtype 7 pointsize 0.5 linecolor "#c2185b" title columnhead
