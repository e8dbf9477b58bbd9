"""Speed, as ratios against other tools in the same run. docs/performance.md has figures."""
