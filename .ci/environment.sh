# python_environment NAME PIP-ARGUMENT...: install into .tools/environments/NAME, once.
# Its interpreter also sees the project and its dependencies, behind its own packages.
# It is kept out of .tools/*/bin, where the tests look for programs by name alone.
python_environment() {
    local folder=.tools/environments/$1 site='import site; print(site.getsitepackages()[0])'
    shift
    grep -qsxF -- "$*" "$folder/installed" && return
    [ -x "$folder/bin/pip" ] || .venv/bin/python -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check --no-warn-conflicts "$@"
    echo "import site; site.addsitedir('$(.venv/bin/python -c "$site")')" \
        >"$("$folder/bin/python" -c "$site")/project.pth"
    echo "$*" >>"$folder/installed"
}
