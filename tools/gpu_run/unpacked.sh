#!/bin/bash
# `apptainer` on a machine without FUSE. The easyblock takes only a SIF, so this runs the unpacked copy instead.
work=${0%/*}/.. arguments=()
for argument; do
    [[ " ${arguments[*]} " == *" exec "* && $argument -ef $work/pytorch.sif ]] && argument=$work/unpacked
    arguments+=("$argument")
done
# The runtime unpacks the easyblock's tiny trial image by itself.
APPTAINER_UNSQUASH=1 APPTAINER_UNDERLAY=1 exec "$work/bundle/apptainer/bin/apptainer" "${arguments[@]}"
