# What the papers' recipes share. They set `root` to the checkout, and then source this with their own arguments.

stage=${1:-}
[ $# = 0 ] || shift # what is left are flags for the stage's script

# With a trap, bash outlasts a scheduler's SIGTERM until the ranks have saved, and then begins nothing more.
trap 'exit 143' TERM

script() { # SCRIPT, then flags
    PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} python "$root/$1" "${@:2}"
}

on_all_gpus() { # SCRIPT, then flags. The recipe's `launch` is a command line, and so is split into words.
    $launch "$root/$1" "${@:2}"
}

refuse() {
    echo "error: $1" >&2
    exit 2
}

no_flags() { # the stage's flags
    [ $# = 0 ] || refuse "the stage $stage takes no flags, and got: $*"
}

resize_for() { # MODEL, BENCHMARK. The protocol's, by name, or a tuned model would keep the view that it trained with.
    case ${1##*/}:$2 in
    Qwen2.5*:mindcube) echo area:3136-230400 ;;
    Qwen2.5*) echo crop:518 ;;
    Qwen*:mindcube) echo area:4096-230400 ;;
    Qwen*) echo area:200704-1605632 ;;
    *) echo native ;;
    esac
}
