# What the recipes for a CPU share. They set `root` to the checkout, and then source this.

# glibc would hand each large tensor's memory back and fetch it again, which costs up to a fifth of the time on a CPU.
export MALLOC_MMAP_THRESHOLD_=${MALLOC_MMAP_THRESHOLD_:-1000000000}
export MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-4000000000}
export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.hugetlb=1} # and huge pages, where the kernel gives them on request

run() {
    printf '\n[%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
    PYTHONPATH=$root "${PYTHON:-python}" "$root/$1" "${@:2}"
}

unless() { # FILE, and the command that makes it
    [ -e "$1" ] || run "${@:2}"
}

# Runs two commands at once, on half the cores each. With a model this small, two processes beat two threads.
# All that the second prints waits in the pipe until the first has ended, and then goes to stderr, where its errors
# belong. In a pipeline, Ctrl-C reaches both, and either's failure is the recipe's.
side_by_side() ( # FIRST SECOND
    OMP_NUM_THREADS=$("${PYTHON:-python}" -c 'import torch; print(max(torch.get_num_threads() // 2, 1))')
    export OMP_NUM_THREADS
    "$2" 2>&1 | {
        "$1" </dev/null
        cat >&2
    }
)

fastest_dtype() { # A CPU that has instructions for bfloat16 is several times as fast in it, and any other far slower.
    if grep -qsE 'avx512_bf16|amx_bf16' /proc/cpuinfo; then echo bfloat16; else echo auto; fi
}

one_resize() { # MODEL. Left to their defaults, the two trainers would show a Qwen different views.
    case ${1##*/} in *[Qq]wen*) echo "${RESIZE:-fit:518}" ;; *) echo "${RESIZE:-native}" ;; esac
}

import_rooms() { # SCANS in the plain layout, OUT. The two kinds of question that are nearest to the rendered scenes'.
    run import_scans.py --layout plain --scans "$1" --kinds left_right nearer_to_camera --out "$2"
}

has_depth() { # A folder of scenes. A model that is fused with depth cannot answer about one that has none.
    compgen -G "$1/scenes/*/t*/depth" >/dev/null
}
