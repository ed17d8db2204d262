name: ci

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint
      - run: make test
      - uses: azure/setup-helm@v4
      - uses: helm/kind-action@v1
        with:
          cluster_name: kind
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$HOME/go/bin" >>"$GITHUB_PATH"
      - name: Build the images
        run: |
          docker build --target operator -t gossipjob-operator:0.1.0 .
          docker build --target worker -t gossipjob-worker:0.1.0 \
            --build-arg PIP_EXTRA_INDEX_URL --build-arg PIP_CONSTRAINT=/opt/gossipjob/constraints.txt .
          kind load docker-image gossipjob-operator:0.1.0 gossipjob-worker:0.1.0
      - run: TEST_KUBECONFIG=$HOME/.kube/config make test-cluster

  publish:
    if: github.ref_type == 'tag'
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Name the release
        run: |
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - name: Publish the images
        run: |
          publish() { docker build --push -t "$REGISTRY/$1" "${@:2}" . && docker system prune -af; }
          worker=(--target worker --build-arg PIP_CONSTRAINT=/opt/gossipjob/constraints.txt)
          publish "gossipjob-operator:$VERSION" --target operator
          publish "gossipjob-worker:$VERSION" "${worker[@]}" --build-arg PIP_EXTRA_INDEX_URL
          publish "gossipjob-worker:$VERSION-cuda" "${worker[@]}"
      - name: Publish the chart
        run: |
          sed -i "s|repository: gossipjob-operator|repository: $REGISTRY/gossipjob-operator|" charts/gossipjob/values.yaml
          helm package charts/gossipjob --version "$VERSION" --app-version "$VERSION"
          helm push "gossipjob-$VERSION.tgz" "oci://$REGISTRY/charts"
