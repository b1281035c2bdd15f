#!/bin/sh
# Runs the kafka-mirrors program that lies beside this script, or beside what a link to it points to.
exec "$(dirname -- "$(readlink -f -- "$0")")/kafka-mirrors" "$@"
