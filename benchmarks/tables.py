"""The command line and the output of a benchmark that has several tables."""

import os
import signal
import sys
import time


def arguments_for(parser, tables, full, toy):
    """The parsed arguments, with the tables to run and the sizes at which to run them."""
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; by default all")
    parser.add_argument("--toy", action="store_true", help="only show that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - tables.keys():
        parser.error(f"there is no table {min(unknown)!r}. The tables are {', '.join(tables)}.")
    vars(arguments).update(toy if arguments.toy else full, tables=arguments.tables or list(tables))
    signal.signal(signal.SIGTERM, _unwind)
    return arguments


def _unwind(number, _):
    """Exit through every `with`, so that the benchmark stops its servers. `timeout` sends the signal twice."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def process_cpu_s(pid):
    return time.clock_gettime(~pid << 3 | 2)  # the kernel's clock for a whole process


def print_table(name, rows):
    """As Markdown. The first row has the headings."""
    print(f"\n{name} (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)\n")
    for at, row in enumerate(rows):
        print("|", " | ".join(map(str, row)), "|" + ("\n" + "|---" * len(row) + "|") * (at == 0), flush=True)
