#!/bin/sh
# Repeats the MMCo paper's tables and figures on a job that has truth, and writes a CSV file for each.
# Usage: jobs/experiments.sh JOB [KEY=VALUE ...]
# VOTERS replaces Table 3's rows, for a job with other modalities.
set -eu
job=$1
shift
content='[rgb],[motion],[audio],[concat],[text],[rgb,motion,audio]'
with_text='[concat,text],[rgb,text],[rgb,motion,text],[rgb,motion,audio,text],[rgb,motion,audio,concat,text]'

experiment() {
  name=$1
  shift
  echo "$name"
  webly compare "$job" train.recipe=paper features.text.encoder=textcnn "$@" --csv "$name.csv"
}

experiment table-1-methods "$@" train.method=batch,spl,hnm,baby,well,online-well,mmco,auto
experiment table-1-voting "$@" train.method=mmco train.voting=max,average,product
experiment table-2-hard-examples "$@" train.method=online-well,mmco \
  --metrics easy_map,normal_map,hard_map,easy_recall,normal_recall,hard_recall
experiment table-3-modalities "$@" train.method=mmco "train.voters=${VOTERS:-$content,$with_text}"
experiment figure-3-selection "$@" train.method=online-well,mmco train.keep_end=0.3,0.4,0.5,0.6,0.8,1
experiment figure-4-data-size "$@" train.method=online-well,mmco,auto train.share=0.1,0.3,1
experiment figure-7-noise "$@" train.method=online-well,mmco,auto noise=0.2,0.4,0.6,0.8,0.9
