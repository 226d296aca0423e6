"""The subset of the Hub's dataset routes that `huggingface_hub` and `datasets` use."""

import base64
import json
import re
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlencode

import yaml

from .repos import NAMESPACES, ROLES, USER, Repo, compute_blob_id, format_lfs_pointer, hash_bytes
from .server import Response, make_error_response

REPO_PATTERN = r"(?P<repo>[^/]+/[^/]+)"
REVISION_PATTERN = r"(?P<revision>[^/]+)"
API_PATTERN = f"/api/datasets/{REPO_PATTERN}"
# The name of each route, which tests use, with its handler in `Router` and its pattern.
ROUTES = {
    "whoami": ("get_account", "GET /api/whoami-v2"),
    "create": ("create_repo", "POST /api/repos/create"),
    "validate_yaml": ("validate_yaml", "POST /api/validate-yaml"),
    "info": ("get_info", f"GET {API_PATTERN}(/revision/{REVISION_PATTERN})?"),
    "refs": ("list_refs", f"GET {API_PATTERN}/refs"),
    "tree": ("list_tree", f"GET {API_PATTERN}/tree/{REVISION_PATTERN}(/(?P<path>.*))?"),
    "paths_info": ("get_paths_info", f"POST {API_PATTERN}/paths-info/{REVISION_PATTERN}"),
    "commits": ("list_commits", f"GET {API_PATTERN}/commits/{REVISION_PATTERN}"),
    "discussions": ("list_discussions", f"GET {API_PATTERN}/discussions"),
    "preupload": ("get_upload_modes", f"POST {API_PATTERN}/preupload/{REVISION_PATTERN}"),
    "commit": ("create_commit", f"POST {API_PATTERN}/commit/{REVISION_PATTERN}"),
    "tag": ("create_tag", f"POST {API_PATTERN}/tag/{REVISION_PATTERN}"),
    "xet_token": ("reject_xet_transfer", f"GET {API_PATTERN}/xet-(read|write)-token/{REVISION_PATTERN}"),
    "lfs_batch": ("get_lfs_upload_urls", rf"POST /datasets/{REPO_PATTERN}\.git/info/lfs/objects/batch"),
    "lfs_upload": ("upload_lfs_object", "PUT /lfs/(?P<oid>.+)"),
    "resolve": ("get_file", f"(GET|HEAD) /datasets/{REPO_PATTERN}/resolve/{REVISION_PATTERN}/(?P<path>.+)"),
}
DATE = "2026-01-01T00:00:00.000Z"


class Router:
    def __init__(self, hub):
        self.hub = hub

    def match_route(self, request):
        for route, (_, pattern) in ROUTES.items():
            if match := re.fullmatch(pattern, f"{request.method} {request.path}"):
                request.route = route
                request.path_parameters = {
                    name: unquote(part) for name, part in match.groupdict().items() if part
                }

    def serve_request(self, request):
        if not request.route:
            return make_error_response(404, "No such route")
        handler_name, _ = ROUTES[request.route]
        try:
            response = getattr(self, handler_name)(request)
        except Response as error_response:
            return error_response
        return response if isinstance(response, Response) else Response(response)

    def _get_role(self, request):
        token = (request.headers["Authorization"] or "").removeprefix("Bearer ")
        if token and token not in ROLES:
            raise make_error_response(401, "Invalid credentials in Authorization header")
        return ROLES.get(token)

    def _require_write_access(self, request, repo_id):
        role = self._get_role(request)
        if role is None:
            raise make_error_response(401, "Invalid username or password.")
        if role != "write" or repo_id.split("/")[0] not in NAMESPACES:
            raise make_error_response(403, "You don't have the rights to write here")

    def _get_repo(self, request, needs_write=False):
        role, repo = self._get_role(request), self.hub.repos.get(request.path_parameters["repo"])
        if repo is None or (repo.private and role is None):
            raise make_error_response(404 if role else 401, "Repository not found", "RepoNotFound")
        # Any authenticated user may open a pull request.
        if needs_write and not (role and "create_pr" in request.query):
            self._require_write_access(request, repo.id)
        return repo

    def _get_commit(self, request, needs_write=False):
        commit = self._get_repo(request, needs_write).resolve_revision(
            request.path_parameters.get("revision", "main")
        )
        if commit is None:
            raise make_error_response(404, "Invalid rev id", "RevisionNotFound")
        return commit

    def _is_lfs_file(self, path, size):
        return path.endswith(".parquet") or size >= self.hub.lfs_threshold_bytes

    def _compute_etag(self, path, content):
        return hash_bytes(content) if self._is_lfs_file(path, len(content)) else compute_blob_id(content)

    def _build_tree_entry(self, commit, path):
        if path not in commit.files:
            return {"type": "directory", "path": path, "size": 0, "oid": compute_blob_id(path.encode())}
        content = commit.files[path]
        entry = {"type": "file", "path": path, "size": len(content)}
        if not self._is_lfs_file(path, len(content)):
            return {**entry, "oid": compute_blob_id(content)}
        if self.hub.omit_lfs_sha256:
            return {
                **entry,
                "oid": compute_blob_id(b"xet" + content),
                "xetHash": hash_bytes(b"xet" + content),
            }
        pointer = format_lfs_pointer(content)
        lfs = {"oid": hash_bytes(content), "size": len(content), "pointerSize": len(pointer)}
        if self.hub.is_access_denied:
            lfs["oid"] = "*" * 64
        return {**entry, "oid": compute_blob_id(pointer), "lfs": lfs}

    def _list_paths(self, commit):
        directories = {str(directory) for path in commit.files for directory in PurePosixPath(path).parents}
        return sorted({*commit.files, *directories} - {"."})

    def _paginate_items(self, request, items):
        start = int(request.query.get("cursor", 0))
        end = start + self.hub.page_size
        link = f'<{self.hub.url}{request.path}?{urlencode({**request.query, "cursor": end})}>; rel="next"'
        return Response(items[start:end], headers={"Link": link} if end < len(items) else {})

    def get_account(self, request):
        if (role := self._get_role(request)) is None:
            raise make_error_response(401, "Invalid username or password.")
        orgs = [{"name": name} for name in NAMESPACES if name != USER]
        return {"name": USER, "orgs": orgs, "auth": {"accessToken": {"role": role}}}

    def create_repo(self, request):
        payload = request.parse_json()
        repo_id = f"{payload['organization'] or USER}/{payload['name']}"
        self._require_write_access(request, repo_id)
        url = f"{self.hub.url}/datasets/{repo_id}"
        if repo_id in self.hub.repos:
            return Response({"error": "You already created this dataset repo", "url": url}, 409)
        self.hub.repos[repo_id] = Repo(repo_id, private=payload.get("visibility") == "private")
        return {"url": url}

    def validate_yaml(self, request):
        header = re.match(r"---\r?\n(.*?)\n---", request.parse_json()["content"], re.DOTALL)
        try:
            yaml.safe_load(header[1] if header else "")
        except yaml.YAMLError as error:
            return Response({"errors": [{"message": str(error)}], "warnings": []}, 400)
        return {"errors": [], "warnings": []}

    def get_info(self, request):
        repo, commit = self._get_repo(request), self._get_commit(request)
        siblings = [{"rfilename": path} for path in sorted(commit.files)]
        return {"id": repo.id, "sha": commit.id, "private": repo.private, "siblings": siblings}

    def list_refs(self, request):
        repo = self._get_repo(request)
        kinds = {"branches": "refs/heads/", "tags": "refs/tags/", "converts": "refs/convert/"}
        if "include_prs" in request.query:
            kinds["pullRequests"] = "refs/pr/"
        return {
            kind: [
                {"name": name, "ref": prefix + name, "targetCommit": commit.id}
                for name, commit in repo.get_refs(prefix).items()
            ]
            for kind, prefix in kinds.items()
        }

    def list_tree(self, request):
        commit, directory = self._get_commit(request), PurePosixPath(request.path_parameters.get("path", ""))
        depth = None if request.query.get("recursive", "").lower() in ("true", "1") else 1
        paths = [
            path for path in self._list_paths(commit) if directory in PurePosixPath(path).parents[:depth]
        ]
        if not paths:
            raise make_error_response(404, "No such directory", "EntryNotFound")
        return self._paginate_items(request, [self._build_tree_entry(commit, path) for path in paths])

    def get_paths_info(self, request):
        commit, requested_paths = self._get_commit(request), parse_qs(request.body.decode()).get("paths", [])
        return [
            self._build_tree_entry(commit, path)
            for path in self._list_paths(commit)
            if path in requested_paths
        ]

    def list_commits(self, request):
        common_fields = {"message": "", "authors": [{"user": USER}], "date": DATE}
        history = self._get_commit(request).get_history()
        return self._paginate_items(
            request, [{"id": commit.id, "title": commit.title, **common_fields} for commit in history]
        )

    def list_discussions(self, request):
        repo = self._get_repo(request)
        common_fields = {
            "isPullRequest": True,
            "createdAt": DATE,
            "repo": {"name": repo.id, "type": "dataset"},
        }
        discussions = []
        for number, commit in repo.get_refs("refs/pr/").items():
            status = "closed" if int(number) in repo.closed_pull_requests else "open"
            if request.query.get("status", status) == status:
                discussions.append(
                    {"num": int(number), "title": commit.title, "status": status, **common_fields}
                )
        return {"discussions": discussions, "count": len(discussions), "start": 0}

    def get_upload_modes(self, request):
        files = self._get_commit(request, needs_write=True).files
        ignore_patterns = request.parse_json().get("gitIgnore", files.get(".gitignore", b"").decode()).split()

        def get_upload_mode(path, size, sample):
            candidates = [PurePosixPath(path), *PurePosixPath(path).parents]
            return {
                "path": path,
                "uploadMode": "lfs" if self._is_lfs_file(path, size) else "regular",
                "shouldIgnore": any(
                    candidate.match(pattern) for candidate in candidates for pattern in ignore_patterns
                ),
                "oid": self._compute_etag(path, files[path]) if path in files else None,
            }

        return {"files": [get_upload_mode(**file) for file in request.parse_json()["files"]]}

    def reject_xet_transfer(self, request):
        return make_error_response(403, "The fake Hub has no Xet storage")

    def get_lfs_upload_urls(self, request):
        self._get_repo(request)
        objects = request.parse_json()["objects"]
        for item in objects:
            if item["oid"] not in self.hub.lfs_objects:
                item["actions"] = {"upload": {"href": f"{self.hub.url}/lfs/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def upload_lfs_object(self, request):
        if hash_bytes(request.body) != request.path_parameters["oid"]:
            raise make_error_response(400, "The upload does not match its checksum")
        self.hub.lfs_objects[request.path_parameters["oid"]] = request.body
        return b""

    def create_commit(self, request):
        repo, parent = self._get_repo(request), self._get_commit(request, needs_write=True)
        header, *operations = map(json.loads, request.body.splitlines())
        revision, expected_parent = (
            request.path_parameters["revision"],
            header["value"].get("parentCommit", parent.id),
        )
        url, pull_request = f"{self.hub.url}/datasets/{repo.id}", None
        ref = revision if revision.startswith("refs/pr/") else f"refs/heads/{revision}"
        if ref not in repo.refs:
            raise make_error_response(404, "Not a branch", "RevisionNotFound")
        if "create_pr" in request.query:
            number = len(repo.get_refs("refs/pr/")) + 1
            ref, parent, pull_request = (
                f"refs/pr/{number}",
                repo.resolve_revision(expected_parent),
                f"{url}/discussions/{number}",
            )
        elif not parent.id.startswith(expected_parent):
            raise make_error_response(412, "A commit has happened since. Please refresh and try again.")
        changes = {item["value"]["path"]: self._get_operation_content(parent, **item) for item in operations}
        commit = repo.create_commit(ref, parent, changes, header["value"]["summary"])
        return {
            "commitOid": commit.id,
            "commitUrl": f"{url}/commit/{commit.id}",
            "pullRequestUrl": pull_request,
        }

    def _get_operation_content(self, parent, key, value):
        if key == "file":
            return base64.b64decode(value["content"])
        if key == "lfsFile" and value["oid"] in self.hub.lfs_objects:
            return self.hub.lfs_objects[value["oid"]]
        if key == "deletedFile" and value["path"] in parent.files:
            return None
        raise make_error_response(404, "A file with this name doesn't exist", "EntryNotFound")

    def create_tag(self, request):
        repo, commit = self._get_repo(request), self._get_commit(request, needs_write=True)
        ref = f"refs/tags/{request.parse_json()['tag']}"
        if ref in repo.refs:
            raise make_error_response(409, "Tag reference exists already")
        repo.refs[ref] = commit
        return {}

    def get_file(self, request):
        commit, path = self._get_commit(request), request.path_parameters["path"]
        headers = {"X-Repo-Commit": commit.id}
        if path not in commit.files:
            raise make_error_response(404, "Entry not found", "EntryNotFound", **headers)
        if self.hub.is_access_denied:
            raise make_error_response(403, "Access to this dataset is restricted", "GatedRepo")
        content = commit.files[path]
        headers["ETag"] = f'"{self._compute_etag(path, content)}"'
        if range_match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or ""):
            start = int(range_match[1])
            part = content[start : int(range_match[2]) + 1 if range_match[2] else None]
            headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
            return Response(part, 206, headers)
        return Response(content, headers=headers)
