# Section 4.4 of the MMCo paper, on the 2018 release. docs/youtube8m.md has the steps that fill the bucket.
#   webly submit jobs/youtube8m.yaml --address URL
# Figure 4, the size of the corpus:
#   webly compare jobs/youtube8m.yaml train.share=0.01,0.03,0.1,0.3,1 train.method=online-well,mmco
youtube8m: s3://YOUR-BUCKET/yt8m/records
splits: s3://YOUR-BUCKET/yt8m/splits.csv
youtube_ids: s3://YOUR-BUCKET/yt8m/youtube_ids.csv
metadata: s3://YOUR-BUCKET/yt8m/info           # yt-dlp's .info.json files
concepts: s3://YOUR-BUCKET/yt8m/vocabulary.csv
truth: records                                 # the data set's own labels; only evaluation reads them
output: s3://YOUR-BUCKET/yt8m/out
preset: paper                                  # the published recipe; train.method=auto is faster and better
