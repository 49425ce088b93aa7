# Updated by `python -m benchmarks NAME --record`. After a manual edit, run `python -m docs.generate`.
results:
  command: python -m benchmarks results
  hardware: not recorded
  software: Python 3.14
  code: '**earlier code**, a development version of 0.3.0 (commit f6b0465) that encoded 4 frames of every short video'
  output:
    videos:
      webly: {jhmdb: 0.909, msrvtt: 0.505, esc50: 0.893, long: 0.755}
      Zero-shot: {jhmdb: 0.88, msrvtt: 0.518, esc50: null, long: 0.726}
      Ridge regression: {jhmdb: 0.503, msrvtt: 0.269, esc50: 0.849, long: 0.175}
    reserved:
      webly: {jhmdb: 0.852, msrvtt: 0.476, esc50: 0.922, long: 0.711}
      Zero-shot: {jhmdb: 0.789, msrvtt: 0.525, esc50: null, long: 0.687}
    subsets:
      webly, 1 concept: {jhmdb: 0.86, msrvtt: 0.264}
      Zero-shot, 1 concept: {jhmdb: 0.714, msrvtt: 0.251}
      webly, 2 concepts: {jhmdb: 0.834, msrvtt: 0.364}
      Zero-shot, 2 concepts: {jhmdb: 0.858, msrvtt: 0.392}
      webly, 5 concepts: {jhmdb: 0.834, msrvtt: 0.446}
      Zero-shot, 5 concepts: {jhmdb: 0.832, msrvtt: 0.424}
    solvers:
      '`auto`': {jhmdb: 0.909, msrvtt: 0.505, esc50: 0.893}
      '`mmco`': {jhmdb: 0.91, msrvtt: 0.507, esc50: 0.895}
      '`online-well`': {jhmdb: 0.913, msrvtt: 0.506, esc50: 0.853}
    ablation:
      '`zero-shot`': {jhmdb: -0.379, msrvtt: -0.176, esc50: 0.0}
      '`competition`': {jhmdb: -0.119, msrvtt: -0.043, esc50: 0.0}
      '`refinement`': {jhmdb: -0.027, msrvtt: -0.007, esc50: -0.04}
      The text modality: {jhmdb: 0.0, msrvtt: 0.002, esc50: -0.04}
      The sentence model, replaced by the TextCNN: {jhmdb: -0.006, msrvtt: 0.0, esc50: -0.034}
    features:
      webly: {yt8m 50: 0.758, yt8m 80: 0.729, yt8m-large: 0.556, div400: 0.257}
title-quality:
  command: null
  hardware: not recorded
  software: not recorded
  code: not recorded
  output:
    Precision: {jhmdb: 0.98, msrvtt: 0.39, esc50: 0.97, long: 0.97}
    Recall: {jhmdb: 0.3, msrvtt: 0.14, esc50: 0.7, long: 0.25}
score-threshold:
  command: null
  hardware: not recorded
  software: not recorded
  code: '**earlier code**, as published in commit 2d9e076'
  output:
    Test scores of 0.5 or more, first fold: {precision: 0.98, recall: 0.72}
    '`export dataset`': {precision: 0.98, recall: 0.78}
    The title matches alone: {precision: 0.98, recall: 0.3}
fitted-thresholds:
  command: webly export JOB thresholds FILE --precision 0.9
  hardware: 2 logical cores, no GPU
  software: Python 3.14
  code: 0.3.0, commit 10bcede
  output:
    truth, jhmdb: {pooled precision: 0.97, mean precision: 0.98, recall: 0.66, concepts with a threshold: 0.91}
    truth, esc50: {pooled precision: 0.9, mean precision: 0.92, recall: 0.6, concepts with a threshold: 0.98}
    truth, msrvtt: {pooled precision: 0.96, mean precision: 0.96, recall: 0.09, concepts with a threshold: 0.2}
    truth, long: {pooled precision: 0.91, mean precision: 0.94, recall: 0.26, concepts with a threshold: 0.61}
    truth, yt8m: {pooled precision: 0.9, mean precision: 0.9, recall: 0.43, concepts with a threshold: 0.82}
    annotations, jhmdb: {pooled precision: 0.97, mean precision: 0.97, recall: 0.65, concepts with a threshold: 0.97}
    annotations, esc50: {pooled precision: 0.91, mean precision: 0.91, recall: 0.69, concepts with a threshold: 1.0}
    annotations, msrvtt: {pooled precision: 0.9, mean precision: 0.85, recall: 0.1, concepts with a threshold: 0.2}
    annotations, long: {pooled precision: 0.82, mean precision: 0.9, recall: 0.3, concepts with a threshold: 0.76}
    annotations, yt8m: {pooled precision: 0.87, mean precision: 0.87, recall: 0.54, concepts with a threshold: 0.98}
    calibration, jhmdb: {pooled precision: 1.0, mean precision: 1.0, recall: 0.4, concepts with a threshold: 1.0}
    calibration, esc50: {pooled precision: 0.93, mean precision: 0.93, recall: 0.62, concepts with a threshold: 1.0}
    calibration, msrvtt: {pooled precision: 0.36, mean precision: 0.72, recall: 0.09, concepts with a threshold: 1.0}
    calibration, long: {pooled precision: 0.93, mean precision: 0.94, recall: 0.17, concepts with a threshold: 1.0}
    calibration, yt8m: {pooled precision: 0.92, mean precision: 0.88, recall: 0.44, concepts with a threshold: 1.0}
onnx:
  command: null
  hardware: 2 logical cores without VNNI, shared with other work, no GPU
  software: Python 3.11 with onnxruntime, PyAV and NumPy for the bundle, and Python 3.14 for webly
  code: 0.3.0, commit c429819
  output:
    ratio: 1.3
    onnx_cpu_s: 78
    webly_cpu_s: 100
    onnx_one_video_cpu_s: 6.5
    webly_one_video_cpu_s: 31.8
    sets:
      jhmdb: {videos: 20, onnx_max_difference: 0.043, onnx_videos_above_0.02: 1}
      msrvtt: {videos: 20, onnx_max_difference: 0.019, onnx_videos_above_0.02: 0}
      esc50: {videos: 20, onnx_max_difference: 0.01, onnx_videos_above_0.02: 0}
      long: {videos: 2, onnx_max_difference: 0.018, onnx_videos_above_0.02: 0}
matchers:
  command: webly compare JOB matcher.method=exact,topic,embedding
  hardware: not recorded
  software: '**Python 3.11**'
  code: '**earlier code**, release 0.2.0 or before'
  output:
    F1 of `embedding` on the second half: 0.249
    F1 of `exact` on the second half: '0.220'
    Core-seconds of `embedding`, in int8: 45
    Core-seconds of `exact`: 1
    '`exact`': {precision: 0.483, recall: 0.143, F1: 0.221}
    '`topic`': {precision: 0.483, recall: 0.144, F1: 0.221}
    '`embedding`': {precision: 0.346, recall: 0.2, F1: 0.253}
budget:
  command: null
  hardware: not recorded
  software: '**Python 3.11**'
  code: '**earlier code**, release 0.2.0 or before'
  output:
    About 23 concepts, with 20% of their true pairs: {every video: 0.578, a tenth as `budget`: 0.567, a tenth as `limit`: 0.289}
    About 9 concepts, with 85% of their true pairs: {every video: 0.596, a tenth as `budget`: 0.567, a tenth as `limit`: 0.421}
adaptation-methods:
  command: webly compare TARGET adapt.source=SOURCE adapt.method=...
  hardware: not recorded
  software: '**Python 3.11**'
  code: '**earlier code**, release 0.2.0 or before'
  output:
    '`auto`': {mAP: 0.646}
    '`replication`': {mAP: 0.574}
    '`rule`': {mAP: 0.544}
    '`lsvm`': {mAP: 0.542}
    '`asvm`': {mAP: 0.54}
    '`target`': {mAP: 0.522}
    '`cdsvm`': {mAP: 0.518}
    '`combined`': {mAP: 0.517}
    '`source`': {mAP: 0.462}
fusion:
  command: null
  hardware: not recorded
  software: '**Python 3.11**'
  code: '**earlier code**, release 0.2.0 or before'
  output: {Largest change in mAP: 0.002}
queue:
  command: python -m benchmarks queue
  hardware: not recorded
  software: Python 3.14
  code: '**earlier code**, a development version of 0.3.0 (first published in commit f6b0465)'
  output: {map: 0.556, gain: 0.034, baseline_gain: 0.012}
queue-clips:
  command: null
  hardware: not recorded
  software: not recorded
  code: '**earlier code**'
  output: {Gain in mAP on msrvtt and on esc50: under 0.01}
duplicate-accuracy:
  command: webly run JOB
  hardware: not recorded
  software: '**Python 3.11**'
  code: '**earlier code**, release 0.2.0 or before'
  output:
    Effect on accuracy:
      yt8m: {groups: 0, mAP: 0.7561, mAP without grouping: 0.7561}
      yt8m with 311 exact duplicates: {groups: 311, mAP: 0.7561, mAP without grouping: 0.7141}
      yt8m with 311 duplicates at a cosine of 0.99 or 0.95: {groups: 311, mAP: 0.7561, mAP without grouping: null}
      yt8m-large: {groups: 7, mAP: '0.5560', mAP without grouping: 0.5562}
      div400: {groups: '50, of which 48 have one uploader', mAP: 0.2511, mAP without grouping: 0.2511}
    SigLIP 2 vectors:
      msrvtt, 524 clips of 8 frames: {clips grouped with a different clip: 1, 'trimmed duplicates found, of 70': 70}
      jhmdb, 479 clips of 3 frames: {clips grouped with a different clip: 7, 'trimmed duplicates found, of 70': 55}
    Recall among a million generated signatures: 0.998
search-accuracy:
  command: null
  hardware: not recorded
  software: '**Python 3.11**'
  code: '**earlier code**, release 0.2.0 or before'
  output: {'msrvtt captions that rank their own clip first among 524, from frames alone': 48.7%, 'Part of a concept''s top 20 that lies in 15% of the index''s lists, on real YouTube-8M features': 97%}
update-accuracy:
  command: null
  hardware: not recorded
  software: Python 3.14
  code: '**earlier code**, a development version of 0.3.0 (first published in commit cbd98be)'
  output:
    Before: {mAP: 0.5451}
    After three updates: {mAP: 0.5561}
    After a full refit: {mAP: 0.5562}
keyframe-accuracy:
  command: null
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output:
    A shot's first frame, as above 480p: {keyframe sampling: 0.725, dense sampling: 0.755}
    0.4 s into a shot, as up to 480p: {keyframe sampling: 0.767, dense sampling: 0.752}
int8-accuracy:
  command: null
  hardware: 2 virtual cores of an AMD EPYC (Zen 5, with AVX-512 VNNI and bfloat16), 24 GB, no GPU
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output:
    VNNI: {lowest cosine to float32: 0.998, test mAP: 1.0}
    AVX2: {lowest cosine to float32: 0.996, test mAP: 1.0}
decode:
  command: python -m benchmarks decode
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output:
    ratio: 1.457
    fixed-gop: {ratio: 7.927, seconds: 0.6825, baseline_seconds: 5.41, cost_in_keyframe_decodes: 9.034}
    long-720p: {ratio: 13.29, seconds: 0.3345, baseline_seconds: 4.447, cost_in_keyframe_decodes: 2.065}
    short-1080p: {ratio: 1.833, seconds: 0.3592, baseline_seconds: 0.6583, cost_in_keyframe_decodes: 3.679}
    short-360p: {ratio: 1.457, seconds: 0.1078, baseline_seconds: 0.1571, cost_in_keyframe_decodes: 6.44}
catalog:
  command: python -m benchmarks catalog
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output: {ratio: 31.94, seconds: 22.61, objects_per_s: 884.7, baseline_seconds: 722.0}
memory:
  command: python -m benchmarks memory
  hardware: 2 virtual cores of an AMD EPYC (Zen 5, with AVX-512 VNNI and bfloat16), 24 GB, no GPU
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output: {peak_gb_at_200: 3.7, peak_gb_at_2000: 4.2}
rerun:
  command: python -m benchmarks rerun
  hardware: 2 virtual cores of an AMD EPYC (Zen 5, with AVX-512 VNNI and bfloat16), 24 GB, no GPU
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output: {ratio: 15, rerun_100_s: 0.8, rerun_100000_s: 3.1, decode_3_hours_gb: 0.22, decode_4k_gb: 0.28}
labels:
  command: python -m benchmarks labels --size 0.3
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output: {ratio: 3.73, videos_per_s: 45820.0, baseline_videos_per_s: 12290.0, slowdown_from_239_concepts: 1.231, catalog_command_s: 11.14,
    labels_command_s: 29.9}
import:
  command: python -m benchmarks import
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output: {ratio: 2.243, videos_per_s: 56850.0, ratio_through_ray: 1.632, baseline_videos_per_s: 25350.0, command_videos_per_s: 8305.0}
train-step:
  command: python -m benchmarks train-step
  hardware: 2 virtual cores of an AMD EPYC (Zen 5, with AVX-512 VNNI and bfloat16), 24 GB, no GPU
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output: {ratio: 2.4, rows_per_s: 11100, ratio_with_the_baselines_products: 1.2, ratio_on_an_amd_zen_3: 1.1}
train:
  command: python -m benchmarks train
  hardware: 2 virtual cores of an AMD EPYC (Zen 5, with AVX-512 VNNI and bfloat16), 24 GB, no GPU
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output:
    ratio: 9.8
    seconds: 64
    map: 0.617
    baseline_seconds: 626
    baseline_map: 0.605
    real features: {seconds: 13, map: 0.561, ridge_seconds: '1.0', ridge_map: '0.530'}
adapt:
  command: python -m benchmarks adapt
  hardware: 2 virtual cores of an AMD EPYC (Zen 5, with AVX-512 VNNI and bfloat16), 24 GB, no GPU
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output: {ratio: 14, cdsvm_map: 0.987, combined_map: 0.988}
duplicates:
  command: python -m benchmarks duplicates
  hardware: 2 shared CPU cores
  software: '**Python 3.11**'
  code: '**earlier code**, release 0.2.0 or before'
  output: {read_and_sign_core_seconds: 10, videos_dropped: 12986, train_seconds: over 100}
search:
  command: python -m benchmarks search
  hardware: 2 virtual cores of an AMD EPYC (Zen 5, with AVX-512 VNNI and bfloat16), 24 GB, no GPU
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output: {ratio: 330, query_ms: 26, recall: 1.0, command_s: '1.0', help_s: 0.07}
moments:
  command: python -m benchmarks moments --size 10
  hardware: 2 cores with AVX2 only
  software: Python 3.14
  code: '**earlier code**, release 0.2.0'
  output: {ratio: 1200, query_ms: 108, recall: 0.97}
review:
  command: null
  hardware: 2 logical cores without VNNI, no GPU
  software: Python 3.14
  code: 0.3.0, commit c7665ee
  output:
    status_ms: 4
    html_ms: 21
    overview_ms: 87
    questions_ms: 46
    concept_questions_ms: 28
    random_checks_ms: 26
    timeline_ms: 85
    explanation_ms: 146
    check_draw_ms: 9
    annotation_ms: 113
    concept_ms: 41
    threshold_ms: 6
    threshold_save_ms: 23
    threshold_removal_ms: 16
    threshold_undo_ms: 17
    history_ms: 51
    title_search_ms: 61
    content_search_ms: 155
    title_search_next_page_ms: 69
    content_search_next_page_ms: 144
    file_name_search_ms: 49
    concept_list_ms: 11
    concept_source_ms: 4
    edit_preview_ms: 138
    edit_ms: 21
    edit_undo_ms: 14
    annotation_removal_ms: 106
review-start:
  command: null
  hardware: not recorded
  software: '**Python 3.11**'
  code: '**earlier code**, release 0.2.0 or before'
  output: {'First start after training, for a million videos and 4,716 concepts': 100 s}
review-media:
  command: null
  hardware: 2 virtual cores of an AMD EPYC (Zen 5, with AVX-512 VNNI and bfloat16), 24 GB, no GPU
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output: {A six-second preview of a 720p video: 0.4 to 0.6 s, '`webly report` for a million videos': 37 s, A loaded predictor's time beyond decoding and encoding: not
      measurable}
scale:
  command: python -m benchmarks scale
  hardware: 2 virtual cores of an AMD EPYC (Zen 5, with AVX-512 VNNI and bfloat16), 24 GB, no GPU
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output:
    time_per_video_against_small: 0.9
    small: {videos: 200000, seconds: 105, train_seconds: 73, peak_gb: 5.7, map: 0.665}
    large: {videos: 2000000, seconds: 942, train_seconds: 822, peak_gb: 8.4, map: 0.807}
storage:
  command: null
  hardware: not recorded
  software: '**Python 3.11**'
  code: '**earlier code**, release 0.2.0 or before'
  output:
    Default sampling, videos of up to 10 minutes: {features: 1.1 MB at most, index: 1.2 MB}
    '`every: 2`': {features: 2.8 MB, index: 3.1 MB}
sizing:
  command: null
  hardware: projected from 2 cores of an AMD EPYC (Zen 5)
  software: '**Python 3.11**, PyTorch 2.13'
  code: '**earlier code**, release 0.2.0 or before'
  output:
    'YouTube-8M 2018, 6 million records: import': {2 cores: 2 min, 64 cores: bound by storage, features stored: 28 GB}
    'The same: matching titles and descriptions': {2 cores: 3 min, 64 cores: seconds, features stored: null}
    'The same: `auto` and evaluation': {2 cores: 45 min, 64 cores: minutes, features stored: null}
    '6 million video objects: catalog, from one sequential listing': {2 cores: 1 h, 64 cores: 1 h, features stored: null}
    'The same: reading one sidecar for each': {2 cores: 35 min, 64 cores: minutes, features stored: null}
nightly:
  command: python -m benchmarks nightly
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output: {ratio: 6.909, rerun_fraction: 0.1447, first_run_s: 144.3, rerun_s: 20.88, was_updated: true, map: 0.7321, map_after_refit: 0.732}
extract:
  command: python -m benchmarks extract --size 0.4
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output:
    ratio: 2.211
    instruction_set: AVX2
    fixed-gop:
      ratio: 3.297
      seconds: 9.963
      baseline_seconds: 32.85
      precisions: [int8]
    long-720p:
      ratio: 3.847
      seconds: 8.766
      baseline_seconds: 33.72
      precisions: [int8]
    short-1080p:
      ratio: 2.52
      seconds: 3.816
      baseline_seconds: 9.619
      precisions: [int8]
    short-360p:
      ratio: 2.211
      seconds: 3.112
      baseline_seconds: 6.88
      precisions: [int8]
    ucf:
      ratio: 2.241
      seconds: 3.278
      baseline_seconds: 7.344
      precisions: [int8]
    msrvtt:
      ratio: 2.855
      seconds: 2.526
      baseline_seconds: 7.213
      precisions: [int8]
driver:
  command: python -m benchmarks driver --size 0.3
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61
  code: 0.3.0
  output: {ratio: 18.02, driver_ms_per_video: 0.3591, driver_bytes_per_video: 417.0, videos: 3600}
driver-breakdown:
  command: null
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61
  code: 0.3.0
  output: {'webly''s own thread, ms per video': 0.02, 'Ray Data''s scheduling loop, at any rate': about 7% of a core, 'Release 0.2.0''s driver, ms per video': 0.85}
short-video-frames:
  command: null
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output: {'jhmdb, retrained: mAP with 4 frames': 0.909, 'jhmdb, retrained: mAP with 2 to 4 frames': 0.906, 'msrvtt, stored model: change in mAP': -0.004}
sizing-rates:
  command: null
  hardware: 2 virtual cores of an Intel Xeon at 2.0 GHz (Skylake, no VNNI), 24 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output: {Default features of a one-minute 720p video: 8.8 CPU seconds, Of which decoding: 0.33 CPU seconds, '`auto` with 4,716 concepts': 'about
      1,000 videos per CPU second', '`mmco` for 35 epochs with 285 concepts': about 150 videos per CPU second}
sizing-extraction:
  command: null
  hardware: projected from the measured rates above
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61, libraries restricted to AVX2
  code: 0.3.0
  output:
    Upper bound with one GPU and 16 cores, one minute of 720p: 48 videos/s
    Upper bound with one GPU and 16 cores, 15 s of 1080p: 44 videos/s
    '`mmco` on 2 cores, 6 million videos and 285 concepts': 5.6 h
    100,000 videos: {2 cores: 122 h, 64 cores: 3.8 h, 'one GPU and 16 cores, at best': 35 min, features stored: 2 GB}
    6 million videos: {2 cores: null, 64 cores: 10 days, 'one GPU and 16 cores, at best': 35 h, features stored: 120 GB}
precision:
  command: python -m benchmarks precision
  hardware: 2 logical cores of Intel(R) Xeon(R) Processor @ 2.00GHz (AVX512), 25 GB, no GPU
  software: Python 3.14.8, PyTorch 2.16.0, Ray 2.61.0
  code: 0.3.0, commit 13f4ad0-dirty
  output:
    ratio: 1.04
    Precision intervals:
      jhmdb: {intervals: 206, coverage: 1.0, coverage after retraining: 1.0, mean width: 0.23, mean random checks: 4.71, mean skips: 0.335}
      msrvtt: {intervals: 113, coverage: 1.0, coverage after retraining: 1.0, mean width: 0.39, mean random checks: 3.96,
        mean skips: 0.575}
      esc50: {intervals: 277, coverage: 1.0, coverage after retraining: 1.0, mean width: 0.341, mean random checks: 4.8, mean skips: 0.332}
      yt8m: {intervals: 280, coverage: 0.989, coverage after retraining: 0.995, mean width: 0.433, mean random checks: 6.6,
        mean skips: 0.554}
    Flags from the quality alone:
      jhmdb: {concepts of 4 models: 44, true AP under 0.5: 0, flagged: 3, both: 0, 'mean true AP, flagged': 0.67, 'mean true AP, others': 0.959}
      msrvtt: {concepts of 4 models: 76, true AP under 0.5: 38, flagged: 47, both: 31, 'mean true AP, flagged': 0.448, 'mean true AP, others': 0.635}
      esc50: {concepts of 4 models: 80, true AP under 0.5: 1, flagged: 3, both: 0, 'mean true AP, flagged': 0.688, 'mean true AP, others': 0.898}
      yt8m: {concepts of 4 models: 248, true AP under 0.5: 24, flagged: 51, both: 13, 'mean true AP, flagged': 0.623, 'mean true AP, others': 0.794}
