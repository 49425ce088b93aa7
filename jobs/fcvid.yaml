# The MMCo paper's experiments on FCVID, which its authors give out on request. Any corpus with truth will do instead.
# jobs/experiments.sh repeats the paper's tables and figures with this file.
videos: fcvid/videos
metadata: fcvid/metadata.csv  # id, title, description, tags
concepts: fcvid/concepts.txt  # the 239 class names, in the order of the label file's columns
fcvid:
  split: fcvid/FCVID_VideoName_TrainTestSplit.txt
  labels: fcvid/FCVID_Label.txt
output: fcvid/out
preset: paper
features:
  motion: {weights: fcvid/p3d_rgb_199.checkpoint.pth.tar}
