"""Assertions on the responses of the HTTP API."""


async def fetch_json(request, expected_status=200):
    """Await the aiohttp `request`, check its status and content type, and return its JSON body."""
    response = await request
    assert response.status == expected_status, await response.text()
    assert ("problem+json" in response.content_type) == (expected_status >= 400)
    return await response.json(content_type=None)
