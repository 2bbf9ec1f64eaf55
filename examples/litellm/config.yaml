# An ordinary config. One variable adds the middleware:
#
#   export LITELLM_WORKER_STARTUP_HOOKS=headroom_middleware.litellm:install
#   litellm --config examples/litellm/config.yaml

model_list:
  - model_name: assistant
    litellm_params:
      model: anthropic/claude-sonnet-4-5
      api_base: os.environ/ANTHROPIC_BASE_URL
      api_key: os.environ/ANTHROPIC_API_KEY
  - model_name: reviewer
    litellm_params:
      model: openai/gpt-5
      api_base: os.environ/OPENAI_BASE_URL
      api_key: os.environ/OPENAI_API_KEY

# For a model with several deployments, these two keep each conversation where its cache is.
router_settings:
  optional_pre_call_checks: [session_affinity]
environment_variables:
  HEADROOM_MIDDLEWARE_AFFINITY_HEADER: x-litellm-session-id

litellm_settings:
  disable_hf_tokenizer_download: true

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
  disable_model_info_refresh: true
